"""Small wdinfo sets, as someone else would write them."""

import io
import json
import tarfile


def write_tar(path, members, format=tarfile.GNU_FORMAT):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=format) as tar:
        for name, content in members:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


def write_tree(folder, key, tar, names):
    extension, content = {"text": ("txt", str.encode), "metas": ("json", lambda n: json.dumps({"of": n}).encode())}[key]
    write_tar(folder / key / tar, [(f"{name}.{extension}", content(name)) for name in names])


def write_wdinfo(folder, tars, root=None):
    """Its counts are wrong, since a reader must not lean on them."""
    folder.mkdir(parents=True, exist_ok=True)
    fields = {"root": str(root or folder), "data_list": tars, "total_key_count": 4 * len(tars), "chunk_size": 4}
    (folder / "wdinfo.json").write_text(json.dumps(fields))
    return folder


def write_set(folder, counts, prefix="s"):
    """Samples are named by their place in the set: s0, s1, ..."""
    tars, first = [f"part/{number}.tar" for number in range(len(counts))], 0
    for tar, count in zip(tars, counts, strict=True):
        for key in ("text", "metas"):
            write_tree(folder, key, tar, names(first + count, prefix)[first:])
        first += count
    return write_wdinfo(folder, tars)


def names(count, prefix="s"):
    return [f"{prefix}{number}" for number in range(count)]


def keys(samples):
    return [sample["__key__"] for sample in samples]


def drop_or_multiply(sample):
    """None to three of each, and what they hold depends on the seed."""
    return [sample | {"copy": n, "draw": sample["__seed__"] % 1000} for n in range(int(sample["text"][1:]) % 4)]
