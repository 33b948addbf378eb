"""What differs between servers and operating systems."""
