"""The router of a mixture of experts: logits, scores and the top k."""
