"""Other projects' names and arguments, mapped onto `seqfuse.nn` and the ops."""
