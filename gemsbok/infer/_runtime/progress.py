"""The progress bar."""

from tqdm.auto import tqdm

from gemsbok.infer._runtime.processes import is_follower


def progress_bar(total: int | float, shown: bool, description: str | None = None) -> tqdm:
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    is_hidden = not shown or is_follower()
    return tqdm(total=total, desc=description, disable=is_hidden, bar_format=layout)
