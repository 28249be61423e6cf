"""The emulator runs right kernels correctly, and reports wrong ones."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from . import CompileError, KernelFault, cupy, record, seed_launch_order

pytestmark = pytest.mark.skipif(shutil.which("g++") is None, reason="needs g++")

PREAMBLE = """
using u64 = unsigned long long;
constexpr unsigned ALL = ~0u, THREADS = 64;
struct alignas(16) Quad { unsigned item[4]; };
struct Column { const char* data; long long stride; };
"""


def compile_kernel(body, parameters="unsigned* data"):
    code = f"""{PREAMBLE}
extern "C" __global__ void __launch_bounds__(2 * (THREADS)) probe({parameters}) {{
    const unsigned t = threadIdx.x;
#line 1 "probe.cu"
{body}
}}"""
    return cupy.RawModule(code=code, options=("--std=c++17",)).get_function("probe")


def run(body, blocks=1):
    data = cupy.arange(64, dtype=np.uint32)
    compile_kernel(body)((blocks,), (64,), (data,))
    return data.get()


def test_block_reduction_sums_a_strided_column():
    kernel = compile_kernel(
        """
        __shared__ double partial[4];
        double sum = 0;
        for (long long i = blockIdx.x * blockDim.x + t; i < n; i += gridDim.x * blockDim.x)
            sum += *(const double*)(column.data + i * column.stride);
        for (int step = 16; step; step /= 2) sum += __shfl_down_sync(ALL, sum, step);
        if (t % 32 == 0) partial[t / 32] = sum;
        __syncthreads();
        if (t < 4 && !absent) atomicAdd(total, partial[t]);
        """,
        "Column column, long long n, const int* absent, double* __restrict__ total",
    )
    values = np.random.default_rng(0).random((1000, 3))
    column = cupy.asarray(values)[:, 1]
    struct = np.array((column.data.ptr, column.strides[0]), "u8,i8")[()]
    total = cupy.zeros(1)
    with record() as activity:
        kernel((3,), (128,), (struct, len(column), None, total))
    assert total.item() == pytest.approx(values[:, 1].sum())
    assert activity.launches == ["probe"]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("__shfl_sync(ALL, t, 3)", lambda t: t // 32 * 32 + 3),
        ("__shfl_up_sync(ALL, u64(t) << 40, 2) >> 40", lambda t: t - 2 * (t % 32 >= 2)),
        ("__shfl_down_sync(ALL, double(t), 2)", lambda t: t + 2 * (t % 32 < 30)),
        ("-__shfl_xor_sync(ALL, -int(t), 5)", lambda t: t ^ 5),
        ("__ballot_sync(ALL, t == 2 || t == 63)", lambda t: 4 if t < 32 else 2**31),
        ("__any_sync(ALL, t == 40)", lambda t: t >= 32),
        ("__popc(t) + __umulhi(t, 1u << 31)", lambda t: t.bit_count() + t // 2),
        ("min(t, 9u) + max(floor(fabs(log(0.1))), 0.0 / 0.0)", lambda t: min(t, 9) + 2),
    ],
)
def test_intrinsic_returns_expected_value(expression, expected):
    assert run(f"data[t] = {expression};").tolist() == [expected(t) for t in range(64)]


@pytest.mark.parametrize(("blocks", "threads"), [(64, 1), (1, 64)])
def test_execution_order_differs_per_launch_and_is_reproducible(blocks, threads):
    kernel = compile_kernel("data[atomicAdd(data + 64, 1u)] = blockIdx.x + t;")

    def record_orders(test_id):
        seed_launch_order(test_id)
        outputs = cupy.zeros((3, 65), np.uint32)
        for index in range(3):
            kernel((blocks,), (threads,), (outputs[index],))
        return [tuple(order) for order in outputs.get().tolist()]

    first_orders, second_orders = record_orders("first"), record_orders("second")
    assert len({*first_orders, *second_orders}) == 6
    assert record_orders("first") == first_orders


def test_atomics_apply_every_update():
    body = """
        atomicAdd(data, 1u); atomicMax(data + 1, t); atomicOr(data + 2, t);
        atomicMin(data + 63, t + 5);
        for (;;) {
            unsigned seen = *(volatile unsigned*)(data + 3);
            if (atomicCAS(data + 3, seen, seen + 1) == seen) break;
        }"""
    assert run(body, blocks=2)[[0, 1, 2, 3, 63]].tolist() == [128, 63, 63, 131, 5]


@pytest.mark.parametrize(
    ("body", "first"),
    [
        ("if (t >= 32) return; unsigned x = data[t ^ 1]; __syncwarp(); data[t] = x;", 1),
        ("unsigned x = data[63 - t]; __syncthreads(); data[t] = x;", 63),
        ("if (t == 40) atomicOr(data, 7u); while (!*(volatile unsigned*)data) {}", 7),
        ("if (t == 0) ((Quad*)data)[0] = ((Quad*)data)[1];", 4),
        ("if (t < 4) ((unsigned char*)data)[t] = 1;", 0x01010101),
        ("if (t == 0) memcpy(data, (char*)data + 7, 2);", 0x200),
    ],
)
def test_synchronized_access_reports_no_race(body, first):
    assert run(body)[0] == first


TILE = "__shared__ unsigned tile[64]; tile[t] = t;"
FAULTS = {
    "missing barrier": (f"{TILE} data[t] = tile[63 - t];", "race .* shared"),
    "warp barrier for block": (f"{TILE} __syncwarp(); data[t] = tile[63 - t];", "race"),
    "shuffle for barrier": (f"{TILE} __shfl_sync(ALL, t, 0); data[t] = tile[t ^ 1];", "race"),
    "missing second barrier": (
        f"{TILE} __syncthreads(); data[t] = tile[0]; if (t == 0) tile[0] = 1;",
        "race",
    ),
    "missing atomic": ("data[0] += 1;", "race .* global"),
    "plain read of an atomic": ("if (t) atomicAdd(data, 1u); else data[1] = data[0];", "race"),
    "byte of another's word": ("if (t) ((char*)data)[t] = 1; else *(Quad*)data = {};", "race"),
    "read past the end": ("data[t] = data[64];", "out-of-bounds read"),
    "write before the start": ("data[int(t) - 1] = 0;", "out-of-bounds write"),
    "atomic past the end": ("atomicAdd(data + 64, 1u);", "out-of-bounds atomic"),
    "copy past the end": ("memcpy(data + t, data + 64, 4);", "out-of-bounds read"),
    "wild pointer": ("*(unsigned*)(u64(t) * 4) = 0;", "out-of-bounds write"),
    "shared index": (f"{TILE} __syncthreads(); data[t] = tile[t + 1];", "out-of-bounds"),
    "misaligned vector": (
        "if (t == 0) { Quad quad = *(Quad*)(data + 1); data[0] = quad.item[3]; }",
        "misaligned",
    ),
    "skipped barrier": ("if (t == 5) return; __syncthreads();", "deadlock"),
    "skipped shuffle": ("if (t != 5) data[t] = __shfl_sync(ALL, t, 0);", "deadlock"),
    "two barriers": ("if (t % 2) __syncthreads(); else __syncthreads();", "different barriers"),
    "partial mask": ("__syncwarp(1);", "full warp mask"),
    "division by zero": ("data[t] = 7 / data[t];", "division by zero"),
    "wide shift": ("data[t] = 1u << t;", "shift count"),
    "cast overflow": ("data[t] = t * 1e30;", "does not fit"),
}


@pytest.mark.parametrize(("body", "message"), FAULTS.values(), ids=FAULTS)
def test_fault_is_reported_and_the_next_launch_works(body, message):
    with pytest.raises(KernelFault, match=message):
        run(body)
    assert run("data[t] = __shfl_sync(ALL, t, 3);")[0] == 3


def test_blocks_race_despite_barriers_and_the_fault_names_its_line():
    with pytest.raises(KernelFault, match=r"race .*probe\.cu:2"):
        run("__syncthreads();\nif (t == 0) data[0] = 1;\n__syncthreads();", blocks=2)


def test_freed_memory_is_out_of_bounds():
    kernel = compile_kernel("*(char*)address = 1;", "long long address")
    with pytest.raises(KernelFault, match="out-of-bounds"):
        kernel((1,), (1,), (cupy.zeros(8).data.ptr,))


def test_shared_memory_starts_poisoned_in_every_block():
    body = """__shared__ unsigned cell;
        if (t == 0) { data[blockIdx.x] = cell; cell = 0; }"""
    assert run(body, blocks=2)[:2].tolist() == cupy.empty(2, np.uint32).get().tolist()


@pytest.mark.parametrize(
    ("position", "argument"),
    [
        (0, cupy.zeros(4, np.int8)),
        (0, cupy.zeros(4, np.uint16)),
        (0, cupy.zeros(4, np.uint8)[::2]),
        (0, np.zeros(4, np.uint8)),
        (0, 0),
        (1, 1),
        (1, np.uint32(1)),
        (1, np.float32(1)),
        (1, None),
        (2, np.zeros((), "u8,u4")[()]),
    ],
)
def test_wrong_argument_type_raises(position, argument):
    kernel = compile_kernel("", "const unsigned char* flags, int count, Column column")
    args = [cupy.zeros(4, bool), np.int32(1), np.zeros((), "u8,i8")[()]]
    kernel((1,), (1,), tuple(args))
    args[position] = argument
    with pytest.raises(TypeError, match=rf"args\[{position}\] must be"):
        kernel((1,), (1,), tuple(args))


def test_wrong_argument_count_raises():
    with pytest.raises(TypeError, match="takes 1 arguments, not 2"):
        compile_kernel("")((1,), (1,), (None, None))


@pytest.mark.parametrize(
    ("grid", "block", "message"),
    [
        ((1,), (129,), r"__launch_bounds__\(128\)"),
        ((0,), (1,), "grid must be"),
        ((1, 2), (1,), "grid must be"),
        ((1,), (1025,), "block must be"),
    ],
)
def test_invalid_launch_shape_raises(grid, block, message):
    with pytest.raises(ValueError, match=message):
        compile_kernel("")(grid, block, (None,))


@pytest.mark.parametrize(
    ("declaration", "message"),
    [("extern __shared__ int tile[]", "conflicting"), ("__shared__ int tile[13000]", "48 KB")],
)
def test_unsupported_shared_memory_fails_to_compile(declaration, message):
    with pytest.raises(CompileError, match=message):
        compile_kernel(f"{declaration}; tile[t] = 1; __syncthreads(); data[t] = tile[0];")


def test_concurrent_launches_give_correct_results():
    body = f"{TILE} __syncthreads(); data[t] = tile[63 - t];"
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, [body] * 16))
    np.testing.assert_array_equal(results, [np.arange(64)[::-1]] * 16)
