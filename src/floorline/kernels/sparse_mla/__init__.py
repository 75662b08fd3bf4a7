"""DeepSeek-V4.1 attention: all heads share one vector for each token, and each row lists the tokens that it sees."""
