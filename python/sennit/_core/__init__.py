"""What every operation shares: its signature, its call, its autograd and its operator."""
