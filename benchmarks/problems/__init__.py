"""For each public function and module: its inputs, its cost, and the other ways to do the same job."""
