"""Models on the Hugging Face hub: their files, their headers, and downloading them.

It imports `formats` and what lies below that. The client may import it.
"""
