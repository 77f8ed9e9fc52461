"""What can be swapped: implementations of services, and model providers."""
