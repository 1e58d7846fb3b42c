"""Write run directories incrementally, and read them back."""
