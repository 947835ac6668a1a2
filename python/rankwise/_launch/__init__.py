"""What runs in the processes that Rankwise starts, before and around the program."""
