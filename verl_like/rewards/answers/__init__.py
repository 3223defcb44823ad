"""Final answers: finding one in a response or a ground truth, and telling whether two are equivalent."""
