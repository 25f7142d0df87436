"""Plans, collectives, and an executor for steps on streams. No attention maths."""
