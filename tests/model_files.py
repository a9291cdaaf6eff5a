"""Small files in torch's formats, written without torch."""

import io
import json
import struct
import textwrap
import zipfile
from typing import Any, NamedTuple

import numpy as np

STORAGE_NAMES = {"float32": "Float", "int64": "Long", "bfloat16": "BFloat16"}


class Instance(NamedTuple):
    name: str
    state: Any


class View(NamedTuple):
    storage: np.ndarray
    offset: int
    shape: tuple
    strides: tuple


class Raw(NamedTuple):
    opcodes: bytes


def pickled(value, storages):
    """As torch pickles it. Each array is added to `storages`."""

    def many(values):
        return b"".join(map(one, values))

    def one(value):
        match value:
            case Raw(opcodes):
                return opcodes
            case Instance(name, state):
                return b"c__torch__\n%b\n)\x81%bb" % (name.encode(), one(state))
            case np.ndarray():
                return one(View(value, 0, value.shape, tuple(step // value.itemsize for step in value.strides)))
            case View(storage, offset, shape, strides):
                key = next((key for key, known in storages.items() if known is storage), str(len(storages)))
                storages[key] = storage
                cls = Raw(b"ctorch\n%bStorage\n" % STORAGE_NAMES[storage.dtype.name].encode())
                stored = Raw(one(("storage", cls, key, "cpu", storage.size)) + b"Q")
                return b"ctorch._utils\n_rebuild_tensor_v2\n%bR" % one((stored, offset, shape, strides, False, {}))
            case None | bool():
                return {None: b"N", True: b"\x88", False: b"\x89"}[value]
            case int():
                return b"\x8a\x08" + struct.pack("<q", value)
            case float():
                return b"G" + struct.pack(">d", value)
            case str():
                return b"X" + struct.pack("<I", len(value.encode())) + value.encode()
            case tuple():
                return b"(%bt" % many(value)
            case list():
                return b"](%be" % many(value)
        return b"}(%bu" % many(each for pair in value.items() for each in pair)

    return b"\x80\x02%b." % one(value)


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(f"model/{name}"), content)
    return file.getvalue()


def unzipped(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def torchscript(code, state=None, constants=(), version=3):
    """The members of an archive whose root is an instance of the class `M` in `code`."""
    members = {"version": f"{version}\n", "code/__torch__.py": textwrap.dedent(code)}
    for name, value in (("data", Instance("M", state or {})), ("constants", constants)):
        storages = {}
        members[f"{name}.pkl"] = pickled(value, storages)
        members |= {f"{name}/{key}": array.tobytes() for key, array in storages.items()}
    return members


def exported(weight, target="torch.ops.aten.mul.Tensor"):
    """The members of a program that gives `x * layer.weight` for an `x` of the weight's shape."""

    def tensor(name):
        return {"as_tensor": {"name": name}}

    def tree(kind=None, *children, context=None):
        return {"type": kind, "context": context, "children_spec": children}

    sizes = [{"as_int": len(weight)}]
    meta = {"dtype": 7, "sizes": sizes, "strides": [{"as_int": 1}], "storage_offset": {"as_int": 0}, "layout": 7}
    inputs = [{"name": "self", "arg": tensor("x"), "kind": 1}, {"name": "other", "arg": tensor("w"), "kind": 1}]
    taken = tree("builtins.tuple", tree("builtins.tuple", tree()), tree("builtins.dict", context="[]"))
    call = {"in_spec": json.dumps([1, taken]), "out_spec": json.dumps([1, tree()]), "forward_arg_names": ["x"]}
    module = {
        "graph": {
            "inputs": [tensor("w"), tensor("x")],
            "outputs": [tensor("y")],
            "nodes": [{"target": target, "inputs": inputs, "outputs": [tensor("y")], "metadata": {}}],
            "tensor_values": {"x": meta},
        },
        "signature": {
            "input_specs": [{"parameter": {"parameter_name": "layer.weight"}}, {"user_input": {}}],
            "output_specs": [{"user_output": {}}],
        },
        "module_call_graph": [{"signature": call}],
    }
    config = {"layer.weight": {"path_name": "weight_0", "use_pickle": False, "tensor_meta": meta}}
    program = {"graph_module": module, "range_constraints": {}, "schema_version": {"major": 8, "minor": 20}}
    return {
        "archive_format": "pt2",
        "models/model.json": json.dumps(program),
        "data/weights/model_weights_config.json": json.dumps({"config": config}),
        "data/weights/weight_0": weight.tobytes(),
    }
