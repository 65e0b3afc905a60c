"""The gaps themselves: describing them, testing them, and making them on purpose."""
