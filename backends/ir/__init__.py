"""The intermediate representation: expressions, tensors, primitives and programs."""
