"""Planning a race, running it, and storing it as it goes."""
