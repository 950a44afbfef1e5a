"""A model's vision tower. It has a manifest of its own, so that it takes no memory until an image comes."""
