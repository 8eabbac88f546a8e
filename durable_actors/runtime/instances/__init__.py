"""The actor of a workflow instance, its states, and a part for each thing that it does."""
