"""Records, states, transitions and parsers. Nothing here touches the store."""
