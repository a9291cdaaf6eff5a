"""Who calls native code. A host receives arguments, allocates results and reports failures."""
