"""Reading and writing poker hands in the PHH format."""
