"""What AnnotatedData does to an image and its objects."""
