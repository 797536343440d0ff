"""Running engines on threads of their own, and routing requests between replicas."""
