"""Quotient-remainder embeddings, and the tables behind them."""
