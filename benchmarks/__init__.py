"""`make bench`: colibrid beside llama.cpp and the memory's own speed. docs/performance.md gives the method."""
