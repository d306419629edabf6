"""The plain data types that hold weights."""
