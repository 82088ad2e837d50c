"""The planner: from operands and their labels to steps, and from steps to primitives."""
