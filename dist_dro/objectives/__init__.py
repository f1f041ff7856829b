"""What is minimised. An objective says which points to evaluate and how to weigh them."""
