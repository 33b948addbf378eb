"""Where due work runs: in threads, after the response, in a fork or in a process."""
