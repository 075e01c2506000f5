"""Fit a line for each group in a CSV file, with partial pooling. Saves a plot.

    python examples/hierarchical_regression.py data.csv --x dose --y response --group clinic

Without a file it fits log investment to log market value for 11 US firms in 1935-1954: the data
of Grunfeld (1950), as restored by Kleiber and Zeileis (2008) and shipped in statsmodels.
"""

import argparse
import csv
import io
import re
import sys
import unicodedata
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from gemsbok import infer, ppl
from gemsbok.ppl import distributions as tfd

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "."}


@ppl.seed
def lines(x, group, num_groups):
    """x and y are in standard units. Each group has an intercept and a slope."""
    typical = ppl.sample("typical", tfd.Normal(jnp.zeros(2), 2))
    spread = ppl.sample("spread", tfd.HalfNormal(jnp.ones(2)))
    # The data pin intercepts down better than slopes, so only the slopes are in standard units.
    intercept = ppl.sample("intercept", tfd.Sample(tfd.Normal(typical[0], spread[0]), num_groups))
    offset = ppl.sample("offset", tfd.Normal(jnp.zeros(num_groups), 1))
    slope = ppl.deterministic("slope", typical[1] + spread[1] * offset)
    noise = ppl.sample("noise", tfd.HalfNormal(1))
    ppl.sample("y", tfd.Normal(intercept[group] + slope[group] * x, noise))


class FileProblem(Exception):
    """Something in the file that its owner must decide or mend."""


def tidy(text):
    return " ".join(unicodedata.normalize("NFC", text).replace("\ufeff", "").split())


def decode(raw):
    if raw[:2] in (b"\xff\xfe", b"\xfe\xff"):
        return raw.decode("utf-16")
    if b"\0" in raw:
        raise FileProblem("it isn't plain text. Save it as CSV in UTF-8.")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        print("The file isn't UTF-8, so it is read as Windows-1252.", file=sys.stderr)
        return raw.decode("cp1252", errors="replace")


def find_header(rows, columns):
    """The first line that names all the columns, with its separator and their positions."""
    wanted = [tidy(name).casefold() for name in columns]
    for number, row in enumerate(rows[:100]):
        for separator in ",;\t|":
            cells = next(csv.reader([row], delimiter=separator, skipinitialspace=True), [])
            cells = [tidy(cell).casefold() for cell in cells]
            if all(name in cells for name in wanted):
                if any(cells.count(name) > 1 for name in wanted):
                    raise FileProblem(f"line {number + 1} names one of {columns} twice.")
                return number, separator, cells, [cells.index(name) for name in wanted]
    raise FileProblem(
        f"no line names the columns {columns}, between commas, semicolons or tabs. Choose columns "
        f"with --x, --y and --group. The file begins: {rows[0][:200] if rows else ''!r}"
    )


def read_table(path, columns, decimal):
    """The columns x, y and group, indexed by line number."""
    rows = re.split(r"\r\n|\r|\n", decode(Path(path).read_bytes()).rstrip("\x1a"))
    header, separator, names, positions = find_header(rows, columns)
    width = max(row.count(separator) for row in rows) + 1
    cells = pd.read_csv(
        io.StringIO("\n".join(rows[header:])),
        sep=separator,
        names=range(width),
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    ).fillna("")
    cells = cells.map(tidy).set_axis(cells.index + header + 1)
    is_header = (cells[positions].map(str.casefold) == [names[i] for i in positions]).all(axis=1)
    cells = cells[~is_header & (cells != "").any(axis=1)]
    for line in cells.index[(cells.iloc[:, len(names) :] != "").any(axis=1)]:
        raise FileProblem(
            f"line {line} has more cells than the header. Quote any cell that holds {separator!r}."
        )
    table = cells[positions].set_axis(["x", "y", "group"], axis=1)
    decimal = decimal or decimal_mark(table[["x", "y"]].stack(), separator)
    x, y = (to_numbers(table[k], name, decimal) for k, name in zip("xy", columns, strict=False))
    for line in table.index[x.isna() | (table["group"] == "")]:
        raise FileProblem(f"line {line} has no {columns[0]} or no {columns[2]}. Fill or delete it.")
    for line in table.index[table["group"].str.fullmatch(r"(?i)(grand |sub)?totals?:?|sum")]:
        raise FileProblem(f"line {line} looks like a total, not an observation. Delete it.")
    return table.assign(x=x, y=y)


def decimal_mark(cells, separator):
    """Only a mark that can't be grouping thousands tells which kind of file this is."""
    unclear = cells[cells.str.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")]
    marks = cells.drop(unclear.index).str.extract(r"([.,])[^.,]*$")[0].dropna()
    if len(marks):
        return marks.mode()[0]
    for (line, _), cell in unclear.items():
        if "," in cell or separator != ",":
            raise FileProblem(
                f"{cell!r} on line {line} may hold decimals or thousands. Pass --decimal . or "
                "--decimal , to say which mark starts the decimals."
            )
    return "."


def to_numbers(cells, name, decimal):
    grouping = f"[{',' if decimal == '.' else '.'} ']"
    whole = rf"(\d+|[1-9]\d{{0,2}}({grouping}\d{{3}})+)"
    point = re.escape(decimal)
    pattern = rf"[-+]?({whole}({point}\d*)?|{point}\d+)([eE][-+]?\d+)?"
    cells = cells.str.replace("\N{MINUS SIGN}", "-")
    is_missing = cells.str.casefold().isin(MISSING)
    for line, cell in cells[~is_missing & ~cells.str.fullmatch(pattern)].items():
        raise FileProblem(
            f"{name} is {cell!r} on line {line}, which isn't a plain number with {decimal!r} "
            "before its decimals. Correct it, or leave the cell empty if it is missing."
        )
    plain = cells.str.replace(grouping, "", regex=True).str.replace(decimal, ".")
    return pd.to_numeric(plain.mask(is_missing)).astype("Float64")


def load(options):
    if options.csv is None:
        from statsmodels.datasets import grunfeld

        firms = grunfeld.load_pandas().data
        options.x, options.y = "log market value", "log investment"
        return pd.DataFrame(
            {"x": np.log(firms.value), "y": np.log(firms.invest), "group": firms.firm}
        )
    try:
        table = read_table(options.csv, [options.x, options.y, options.group], options.decimal)
        if table["x"].nunique() < 2 or table["y"].nunique() < 2:
            raise FileProblem(f"{options.x} and {options.y} each need two different values.")
    except (FileProblem, OSError, UnicodeError, csv.Error, pd.errors.ParserError) as problem:
        sys.exit(f"Can't use {options.csv}: {problem}")
    return table


def plot(table, groups, intercepts, slopes, options):
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(groups):
        rows = table[table["group"] == name]
        x, y = (rows[column].to_numpy(float, na_value=np.nan) for column in "xy")
        grid, color = np.linspace(x.min(), x.max(), 20), f"C{index % 10}"
        fitted = intercepts[..., index, None] + slopes[..., index, None] * grid
        axes.plot(x, y, ".os"[index // 10 % 3], color=color, markersize=4, label=name)
        axes.fill_between(grid, *np.quantile(fitted, [0.05, 0.95], (0, 1)), color=color, alpha=0.3)
    # The file's words are text, even with a dollar sign in them.
    axes.set_xlabel(options.x, parse_math=False)
    axes.set_ylabel(options.y, parse_math=False)
    if len(groups) <= 20:
        for text in figure.legend(loc="outside right upper").get_texts():
            text.set_parse_math(False)
    figure.savefig(options.plot)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", nargs="?", help="a table with one observation a row")
    parser.add_argument("--x", default="x", help="the predictor's column")
    parser.add_argument("--y", default="y", help="the response's column; it may have gaps")
    parser.add_argument("--group", default="group", help="the column of group names")
    parser.add_argument("--decimal", choices=".,", help="the decimal mark, if it is ambiguous")
    parser.add_argument("--plot", default="hierarchical_regression.png")
    return parser.parse_args()


def main():
    options = parse_options()
    table = load(options)
    codes, groups = pd.factorize(table["group"], sort=True)
    print(
        f"{len(table)} rows in {len(groups)} groups, {table['y'].isna().sum()} without a response"
    )
    center, unit = table[["x", "y"]].mean(), table[["x", "y"]].std()
    x, y = ((table[column] - center[column]) / unit[column] for column in "xy")
    posterior = infer.nuts(
        lines, jax.random.key(0), x, codes, len(groups), observed={"y": y}, target_accept=0.95
    )
    print("In standard units:")
    dims = {"typical": ["term"], "spread": ["term"]}
    summary = posterior.summary(
        [*dims, "noise"], dims=dims, coords={"term": ["intercept", "slope"]}
    )
    print(summary.round(2).to_string())

    intercept, slope = (posterior.samples[name].astype(float) for name in ("intercept", "slope"))
    slopes = slope * unit["y"] / unit["x"]
    intercepts = center["y"] + intercept * unit["y"] - slopes * center["x"]
    print(f"\nSlope of {options.y} on {options.x}:")
    by_group = pd.DataFrame({"mean": slopes.mean((0, 1)), "sd": slopes.std((0, 1))}, groups)
    print(by_group.to_string(float_format="{:.3g}".format))
    plot(table, groups, intercepts, slopes, options)
    print(f"Saved {options.plot}")


if __name__ == "__main__":
    main()
