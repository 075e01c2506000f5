"""The progress bar."""

from typing import Any

from tqdm.auto import tqdm


def progress_bar(total: int | float, shown: bool, description: str | None = None) -> Any:
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    return tqdm(total=total, desc=description, disable=not shown, bar_format=layout)
