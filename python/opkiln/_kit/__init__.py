"""What a user needs to build and load ops of their own."""
