"""The `Reporter` contract, its combinators, the background thread, and the end of the process."""
