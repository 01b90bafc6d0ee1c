"""How a kernel is compiled, given its scratch memory, and run on several threads."""
