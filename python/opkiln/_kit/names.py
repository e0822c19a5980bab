import keyword
import re

_MAX_LENGTH = 48  # Leaves room for an op's name in ExecuTorch's 99 characters.
_TAKEN = {"aten", "executorch", "opkiln", "prim", "prims", "torch"}
_TORCH_OPS_ATTRIBUTES = {"higher_order", "import_module", "load_library", "loaded_libraries"}
_MACROS = {"linux", "unix"}  # In compilers' GNU modes.


def check_namespace(name: object) -> str:
    """The name becomes a C++ identifier, a CMake target and a namespace of ``torch.ops``."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9])*", name):
        raise ValueError(
            "name must be letters, digits and single underscores, starting with a letter, "
            f"as in my_ops; got {name!r}"
        )
    if len(name) > _MAX_LENGTH:
        raise ValueError(f"name must have at most {_MAX_LENGTH} characters, got {len(name)}")
    if keyword.iskeyword(name) or name in _TAKEN | _TORCH_OPS_ATTRIBUTES | _MACROS:
        raise ValueError(f"name can't be {name}, which is taken")
    return name
