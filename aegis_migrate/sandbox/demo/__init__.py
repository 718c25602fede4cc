"""A whole migration under a live application, on a throwaway server."""
