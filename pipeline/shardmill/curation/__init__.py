"""The steps that filter and rewrite documents, and the arithmetic of deduplication. They know no engine."""
