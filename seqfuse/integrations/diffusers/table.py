"""The manual's table of supported models: `python -m seqfuse.integrations.diffusers.table`."""

from seqfuse.integrations.diffusers.models import PLANS


def markdown() -> str:
    rows = ["| Class | Fused | `set_pattern` |", "|---|---|---|"]
    for name, plan in PLANS.items():
        cells = plan.blocks[0].fusion is not None, plan.grid is not None
        rows.append(
            " | ".join([f"| `{name}`", *("Yes" if cell else "No" for cell in cells)]) + " |"
        )
    return "\n".join(rows)


if __name__ == "__main__":
    print(markdown())
