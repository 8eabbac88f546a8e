"""A codec's work inside the engine: encoding rows, and fetching, owning and deleting blobs."""
