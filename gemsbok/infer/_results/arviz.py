"""Summaries and storage through ArviZ, 0.x or 1.x. It is imported on first use: that is slow."""

import io
import json
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from gemsbok._errors import suggest
from gemsbok._jaxpr import PyTree
from gemsbok.infer._types import Shape

_ATTRIBUTE = "gemsbok"
_SAMPLE_DIMS = ("chain", "draw")
_NUMBERS_AT_ONCE = 2**21  # in a summary, whose working copies are several times the draws

# The way from the root of a tree to an array. A name is itself, and a position is a list of one.
_Keys = list[Any]


def arviz() -> ModuleType:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # 0.x announces 1.0 on import
        import arviz

    return arviz


class Labels(NamedTuple):
    dims: dict[str, list[str]]
    coords: dict[str, Any]

    def updated(
        self, dims: Mapping[str, Sequence[str]] | None, coords: Mapping[str, PyTree] | None
    ) -> "Labels":
        named = {k: [v] if isinstance(v, str) else list(v) for k, v in (dims or {}).items()}
        return Labels({**self.dims, **named}, {**self.coords, **(coords or {})})


def flatten(tree: PyTree) -> dict[str, tuple[_Keys, np.ndarray]]:
    """Each array under a name that netCDF allows, with its keys."""
    flat: dict[str, tuple[_Keys, np.ndarray]] = {}
    for keys, array in _leaves(tree, []):
        name = ".".join(str(k[0] if isinstance(k, list) else k) for k in keys).replace("/", ".")
        if name in flat:
            raise ValueError(f"Two sites would both be called {name!r} in ArviZ. Rename one.")
        flat[name] = keys, array
    return flat


def _leaves(tree: PyTree, keys: _Keys) -> Iterator[tuple[_Keys, np.ndarray]]:
    if hasattr(tree, "_asdict"):
        tree = tree._asdict()
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            yield from _leaves(value, [*keys, key if isinstance(key, str | int) else str(key)])
    elif isinstance(tree, list | tuple):
        for position, value in enumerate(tree):
            yield from _leaves(value, [*keys, [position]])
    elif hasattr(tree, "shape"):
        yield keys, np.asarray(tree)
    else:
        for path, leaf in jax.tree.leaves_with_path(tree):
            if hasattr(leaf, "shape"):
                yield [*keys, jax.tree_util.keystr(path, simple=True, separator=".")], leaf


def _unflatten(pairs: list[tuple[_Keys, np.ndarray]]) -> Any:
    if not pairs[0][0]:
        return pairs[0][1]
    groups: dict[Any, list[Any]] = {}
    for (first, *rest), array in pairs:
        groups.setdefault(first[0] if isinstance(first, list) else first, []).append((rest, array))
    tree = {key: _unflatten(group) for key, group in groups.items()}
    return tuple(tree.values()) if isinstance(pairs[0][0][0], list) else tree


def _dataset(tree: PyTree, labels: Labels, group: str, shapes: Mapping[str, Shape]) -> Any:
    import xarray

    lead = () if group == "observed_data" else _SAMPLE_DIMS
    flat, variables, coords = flatten(tree), {}, dict[str, Any]()
    for name, (_, array) in flat.items():
        shape = array.shape[len(lead) :]
        dims = labels.dims.get(name, []) if group != "sample_stats" else []
        whole = shapes.get(name, shape) if group != "sample_stats" else shape
        if len(dims) > len(whole):
            raise ValueError(f"dims gives {name!r} the axes {dims}, but it has shape {whole}.")
        dims = [*dims, *(f"{name}_dim_{i}" for i in range(len(dims), len(shape)))][: len(shape)]
        if shape != whole[: len(shape)]:  # predictions for new rows, or terms without the missing
            dims = [f"{name}_{group}_{i}" for i in range(len(shape))]
        for dim, size in zip((*lead, *dims), array.shape, strict=True):
            given = np.asarray(labels.coords.get(dim, np.arange(size)))
            if len(given) != size or len(coords.setdefault(dim, given)) != size:
                raise ValueError(
                    f"The axis {dim!r} of {name!r} has {size} elements, but elsewhere or in coords "
                    f"it has {len(coords.get(dim, given))}."
                )
        variables[name] = ((*lead, *dims), array)
    if clash := next((name for name in variables if name in coords), None):
        raise ValueError(f"ArviZ can't hold both a site and an axis called {clash!r}. Rename one.")
    coords = {k: v.astype(str) if v.dtype == object else v for k, v in coords.items()}
    keys = json.dumps({name: keys for name, (keys, _) in flat.items()})
    return xarray.Dataset(variables, coords, {"inference_library": "gemsbok", "site_keys": keys})


def convert(groups: Mapping[str, PyTree], labels: Labels, about: Mapping[str, object]) -> Any:
    import xarray

    shapes = {name: x.shape for name, (_, x) in flatten(groups["observed_data"]).items()}
    shapes |= {name: x.shape[2:] for name, (_, x) in flatten(groups["posterior"]).items()}
    known = [name for tree in groups.values() for name in flatten(tree)]
    for name in labels.dims.keys() - known:
        raise ValueError(f"dims names {name!r}, which isn't a site. {suggest(name, known)}")
    datasets = {name: _dataset(tree, labels, name, shapes) for name, tree in groups.items() if tree}
    datasets["posterior"].attrs[_ATTRIBUTE] = json.dumps(about, default=str)
    if arviz().__version__.startswith("0."):
        return arviz().InferenceData(**datasets)
    return xarray.DataTree.from_dict(datasets)


def summary(
    samples: PyTree, labels: Labels, names: str | Sequence[str] | None, prob: float, is_chain: bool
) -> Any:
    import pandas

    data = _dataset(samples, labels, "posterior", {})
    chosen = list(data.data_vars) if names is None else [names] if isinstance(names, str) else names
    for name in (name for name in chosen if name not in data.data_vars):
        raise ValueError(f"The posterior has no site {name!r}. {suggest(name, data.data_vars)}")
    rows, tables, parts = [], [], list[np.ndarray]()
    at_once = max(1, _NUMBERS_AT_ONCE // (data.sizes["chain"] * data.sizes["draw"]))
    for name in chosen:
        array = data[name]
        axes = [array[dim].values for dim in array.dims[2:]]
        for index in np.ndindex(array.shape[2:]):
            inside = ", ".join(str(axis[i]) for axis, i in zip(axes, index, strict=True))
            rows.append(f"{name}[{inside}]" if index else name)
        flat = array.values.reshape(*array.shape[:2], -1)
        for start in range(0, flat.shape[-1], at_once):
            if sum(part.shape[-1] for part in parts) >= at_once:
                tables.append(_columns(parts, prob, is_chain))
                parts = []
            parts.append(flat[..., start : start + at_once])
    tables.append(_columns(parts, prob, is_chain))
    return pandas.DataFrame({k: np.concatenate([t[k] for t in tables]) for k in tables[0]}, rows)


def _columns(parts: list[np.ndarray], prob: float, is_chain: bool) -> dict[str, np.ndarray]:
    draws = np.concatenate(parts, -1, dtype=float)
    pooled = draws.reshape(-1, draws.shape[-1])
    if len(pooled) == 1:
        return {"estimate": pooled[0]}
    tails = [(1 - prob) / 2, (1 + prob) / 2]
    with warnings.catch_warnings():
        # A site in a branch is NaN where it didn't run, and is summarised where it did.
        warnings.simplefilter("ignore", RuntimeWarning)
        table = {"mean": np.nanmean(pooled, 0), "sd": np.nanstd(pooled, 0, ddof=1)}
        table |= {f"{100 * q:g}%": np.nanquantile(pooled, q, 0) for q in tails}
    return table | (diagnostics(draws) if is_chain else {})


def diagnostics(draws: np.ndarray) -> dict[str, np.ndarray]:
    """ArviZ's ESS and R-hat for an array of shape (chains, draws, elements)."""
    import xarray

    az, unknown = arviz(), np.full(draws.shape[-1], np.nan)
    table = {"ess_bulk": unknown.copy(), "ess_tail": unknown.copy(), "r_hat": unknown.copy()}
    usable = np.isfinite(draws).all((0, 1)) & (np.ptp(draws, (0, 1)) > 0)
    if draws.shape[1] < 8 or not usable.any():
        return table
    draws = draws[..., usable]
    if len(draws) == 1:  # its halves can still be compared
        draws = draws[:, : draws.shape[1] // 2 * 2].reshape(2, -1, draws.shape[-1])
    data = xarray.Dataset({"x": ((*_SAMPLE_DIMS, "element"), draws)})
    with np.errstate(all="ignore"):
        table["ess_bulk"][usable] = az.ess(data, method="bulk")["x"].values.round()
        tail = az.ess(data, method="tail", prob=(0.05, 0.95))
        table["ess_tail"][usable] = tail["x"].values.round()
        table["r_hat"][usable] = az.rhat(data, method="rank")["x"].values
    return table


def write(data: Any, path: str | os.PathLike[str]) -> None:
    """Write beside the target and then rename, so that a failure leaves an older file whole."""
    target = Path(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Can't save {target}: the folder {target.parent} doesn't exist.")
    content = _serialised(data)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder) / "draft.nc"
        with draft.open("wb") as file:
            file.write(content.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)


def _serialised(data: Any) -> io.BytesIO:
    """A netCDF file in memory. HDF5 must not meet a full disk, which crashes the process."""
    import xarray

    encoding = {}
    if not isinstance(data, xarray.DataTree):
        groups = {f"/{name}": data[name] for name in data.groups()}
        data = xarray.DataTree.from_dict(groups)
        # ArviZ 0.x compresses its numbers.
        encoding = {
            name: {k: {"zlib": True} for k, v in group.variables.items() if v.dtype.kind in "biuf"}
            for name, group in groups.items()
        }
    content = io.BytesIO()
    data.to_netcdf(content, engine="h5netcdf", encoding=encoding)
    return content


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Labels, dict[str, Any]]:
    import xarray

    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    foreign = ValueError(f"{path} wasn't written by Posterior.save. Try arviz.from_netcdf.")
    try:
        with xarray.open_datatree(path, engine="h5netcdf") as tree:
            datasets = {name: node.to_dataset().load() for name, node in tree.children.items()}
    except OSError as error:
        raise foreign from error
    if "posterior" not in datasets or _ATTRIBUTE not in datasets["posterior"].attrs:
        raise foreign
    groups, labels = {}, Labels({}, {})
    for group, data in datasets.items():
        if "site_keys" not in data.attrs:
            continue
        keys: dict[str, Sequence[Any]] = json.loads(data.attrs["site_keys"])
        groups[group] = _unflatten([(list(k), data[name].values) for name, k in keys.items()])
        for name in keys if group in ("posterior", "observed_data") else ():
            labels.dims[name] = [str(dim) for dim in data[name].dims if dim not in _SAMPLE_DIMS]
            labels.coords.update((dim, data[dim].values) for dim in labels.dims[name])
    return groups, labels, json.loads(datasets["posterior"].attrs[_ATTRIBUTE])
