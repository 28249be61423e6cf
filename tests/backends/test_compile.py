"""Compiles every kernel specialization with NVRTC and CuPy's flags, which takes no GPU."""

import hashlib
import re
from itertools import product
from typing import NamedTuple, get_type_hints

import numpy as np
import pytest

from gpumetrics.backends.cuda import reductions, structs
from tests.backends.specializations import list_specializations

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")

CUPY_FLAGS = ["--std=c++17", "-ftz=true", "--device-as-default-execution-space"]


def get_compiler_options(architecture):
    return [*CUPY_FLAGS, f"--gpu-architecture={architecture}", "--ptxas-options=-v"]


def compile_source(source, architecture):
    """Return the PTX, and the log with ptxas's report."""
    options = get_compiler_options(architecture)
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"specialization.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    ptx = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return ptx.decode(), log.decode().rstrip("\0")


@pytest.fixture(scope="module")
def compile_with_cache(request):
    """Return `compile_source`, with its results stored in pytest's cache if that is enabled."""
    cache = getattr(request.config, "cache", None)
    if cache is None:
        return compile_source
    # The header of a PTX file has NVRTC's patch version, which `nvrtcVersion` omits.
    compiler_version, _ = compile_source("", "sm_90")

    def load_or_compile(source, architecture):
        inputs = repr((compiler_version, get_compiler_options(architecture), source))
        key = f"nvrtc/{hashlib.sha256(inputs.encode()).hexdigest()}"
        if (result := cache.get(key, None)) is None:
            cache.set(key, result := compile_source(source, architecture))
        return result

    return load_or_compile


def find_ftz_instructions(ptx):
    return set(re.findall(r"\S+\.ftz\S*", ptx))


def list_compile_parameters():
    """Return each specialization for sm_75 and sm_90, and each file's widest for two more."""
    specializations = list_specializations()
    widest = {specialization.file: specialization for specialization in specializations}.values()
    pairs = [*product(specializations, ["sm_75", "sm_90"]), *product(widest, ["sm_80", "sm_100"])]
    return [pytest.param(*pair, id="-".join(map(str, [*pair[0], pair[1]]))) for pair in pairs]


@pytest.mark.parametrize(("specialization", "architecture"), list_compile_parameters())
def test_compiles_with_no_spills_and_no_flush_to_zero(
    compile_with_cache, specialization, architecture
):
    source = specialization.build_source()
    ptx, log = compile_with_cache(source, architecture)
    reports = re.findall(
        r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill", log
    )
    assert len(reports) >= source.count("__global__")
    assert set(reports) == {("0", "0", "0")}, log
    assert "warning" not in log, log
    assert not find_ftz_instructions(ptx)


def test_float32_comparison_is_detected_as_flush_to_zero():
    ptx, _ = compile_source('extern "C" __global__ void k(float* x) { *x = *x > 0; }', "sm_90")
    assert find_ftz_instructions(ptx)


STRUCT_TYPES = [value for name, value in vars(structs).items() if name.endswith("Struct")]
# Constants that the host and the kernels both define.
CONSTANT_ASSERTIONS = {
    "rank_influences.cu": [f"sizeof(ScoreInfluence) == {8 * structs.SCORE_INFLUENCE_WORD_COUNT}"],
    "value_range.cu": [f"FIELD_COUNT == {reductions._RANGE_FIELD_COUNT}"],
    "row_reductions.cu": [
        f"NO_SUMS == {reductions._NO_SUMS}",
        f"SUM_SCORES == {reductions._SUM_SCORES}",
        f"SUM_EXPONENTIALS == {reductions._SUM_EXPONENTIALS}",
    ],
}
# NVRTC has no offsetof, but its front end has this constant expression.
ASSERTION_HELPERS = """
#define OFFSET_OF(type, field) __INTADDR__(&((type*)0)->field)
template <class T> constexpr char FORMAT = '?';
template <> constexpr char FORMAT<i64> = 'q';
template <> constexpr char FORMAT<u64> = 'Q';
template <class T> constexpr char FORMAT<T*> = 'P';
"""
FIELD_FORMATS = {int: "q", structs.U64: "Q", structs.Address: "P"}


def build_layout_assertions(struct_type, cuda_type):
    """Return C++ conditions that hold if `cuda_type` has the layout of `struct_type`."""
    layout = structs.compute_struct_layout(struct_type)
    offsets = [*layout.field_offsets, layout.packer.size]
    conditions = [f"sizeof({cuda_type}) == {layout.packer.size}"]
    for index, (name, field_type) in enumerate(get_type_hints(struct_type).items()):
        conditions += [
            f"OFFSET_OF({cuda_type}, {name}) == {offsets[index]}",
            f"sizeof({cuda_type}::{name}) == {offsets[index + 1] - offsets[index]}",
        ]
        if field_format := FIELD_FORMATS.get(field_type):
            conditions.append(f"FORMAT<decltype({cuda_type}::{name})> == '{field_format}'")
    return conditions


def append_assertions(specialization, conditions):
    assertions = "".join(f'static_assert({text}, "{text}");\n' for text in conditions)
    return specialization.build_source() + ASSERTION_HELPERS + assertions


def find_specialization(cuda_name):
    """Return the specialization with the shortest source that defines the struct `cuda_name`."""
    sources = {candidate: candidate.build_source() for candidate in list_specializations()}
    matches = [key for key, source in sources.items() if f"struct {cuda_name} {{" in source]
    return min(matches, key=lambda match: len(sources[match]))


@pytest.mark.parametrize("struct_type", STRUCT_TYPES, ids=lambda value: value.__name__)
def test_struct_layout_matches_compiler(compile_with_cache, struct_type):
    cuda_name = struct_type.__name__.removesuffix("Struct")
    cuda_type = "ScanState<CountT>" if cuda_name == "ScanState" else cuda_name
    conditions = build_layout_assertions(struct_type, cuda_type)
    compile_with_cache(append_assertions(find_specialization(cuda_name), conditions), "sm_90")


@pytest.mark.parametrize("file", CONSTANT_ASSERTIONS)
def test_shared_constants_match_compiler(compile_with_cache, file):
    specialization = next(match for match in list_specializations() if match.file == file)
    compile_with_cache(append_assertions(specialization, CONSTANT_ASSERTIONS[file]), "sm_90")


def test_swapped_struct_fields_fail_layout_assertions():
    class SwappedStruct(NamedTuple):
        data: structs.Address
        column_stride: int
        row_stride: int

    conditions = build_layout_assertions(SwappedStruct, "StridedArray")
    with pytest.raises(AssertionError, match=r"static assertion failed.*column_stride"):
        compile_source(append_assertions(find_specialization("StridedArray"), conditions), "sm_90")


def test_nested_structs_are_packed_in_declaration_order():
    weights = structs.WeightsStruct(structs.StridedArrayStruct(2, -3, 4), 5, 6, 2**64 - 7, 8, 9)
    packed = structs.pack_struct(structs.SortedKeysStruct(1, weights, 10, 11, 12, 13, 14))
    assert packed.view(np.int64).tolist() == [1, 2, -3, 4, 5, 6, -7, *range(8, 15)]
