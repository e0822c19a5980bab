"""opkiln and two packages of ops, in one Python process and in one app."""

import pytest

EXPORT = """
import my_ops, snake_ops, opkiln, torch

class Model(torch.nn.Module):
    def forward(self, x):
        y = snake_ops.ops.snake(my_ops.ops.scale(x, 0.5)[None], x[:, 0])
        return opkiln.erfinv(my_ops.ops.scale(y, 0.25)[0]).flip(1)

x = torch.tensor([[0.0, 0, 2, 2], [0, 0, 2, 1]])
opkiln.export(Model(), (x,), "all.pte")
torch.testing.assert_close(opkiln.load_program("all.pte")(x), [Model()(x)])
"""
FIRST_VALUE = "0.23"  # erfinv(0.25)

CHECK_SNAKE = """
import opkiln, runpy, snake_ops, torch

snake = runpy.run_path("snake_ops/tests/test_snake.py")["snake"]
args = torch.randn(2, 5, 99), torch.tensor([0.0, 0.01, 0.5, 1.0, -3.0])
traced = ["opcheck", "compile", "executorch"]
print(opkiln.testing.check_op(snake_ops.ops.snake, args, reference=snake, skip=traced)["kernels"])
"""

RUN_IN_EXECUTORCH_ALONE = """
import torch
from executorch.runtime import Runtime
import snake_ops, opkiln, my_ops

method = Runtime.get().load_program("all.pte").load_method("forward")
print(f"{method.execute([torch.tensor([[0.0, 0, 2, 2], [0, 0, 2, 1]])])[0][0, 0]:.2f}")
"""

# Each app is the one in docs/apps.md, with more libraries registered: too early, and then in time.
REGISTER = """
#include <cstdio>
#include <initializer_list>
#include "opkiln/executorch.h"
OPKILN_DECLARE_LIBRARY(snake_ops);
static int add_libraries() {
  for (const auto* library : {LIBRARIES}) {
    std::puts(opkiln::register_with_executorch(library).message());
  }
  return 0;
}
static const int too_early = add_libraries();
int guide_main(int, char**);
int main(int argc, char** argv) {
  add_libraries();
  return guide_main(argc, argv);
}
"""
APPS = """
cmake_minimum_required(VERSION 3.28)
project(apps LANGUAGES CXX)
find_package(snake_ops REQUIRED)
find_package(opkiln REQUIRED COMPONENTS executorch)
find_package(my_ops REQUIRED)
add_library(main OBJECT ../app/main.cpp)
target_compile_definitions(main PRIVATE main=guide_main)
target_link_libraries(main PUBLIC opkiln::executorch
  executorch::kernels_optimized executorch::backend_xnnpack)
function(add_app name order)
  add_executable(${name} register.cpp)
  target_compile_definitions(${name} PRIVATE "LIBRARIES=${order}")
  target_link_libraries(${name} PRIVATE main ${ARGN})
  target_link_options(${name} PRIVATE LINKER:--gc-sections)
endfunction()
add_app(forward "opkiln_ops_opkiln(),opkiln_ops_snake_ops()" opkiln::ops my_ops::ops snake_ops::ops)
add_app(reverse "opkiln_ops_snake_ops(),opkiln_ops_opkiln()" snake_ops::ops my_ops::ops opkiln::ops)
add_app(shared "opkiln_ops_opkiln(),opkiln_ops_snake_ops()"
  opkiln::shared_ops my_ops::shared_ops snake_ops::shared_ops)
add_app(chosen "opkiln_ops_opkiln(),opkiln_ops_snake_ops()")
opkiln_link_ops(chosen PROGRAMS ../all.pte LIBRARIES opkiln my_ops snake_ops)
"""


@pytest.fixture(scope="session")
def program(user, tutorial, snake_ops):
    user.write("export_all.py", EXPORT)
    user.run("python export_all.py")


def test_another_order_of_imports_and_executorchs_own_loader(user, program):
    user.write("run_all.py", RUN_IN_EXECUTORCH_ALONE)
    assert FIRST_VALUE in user.run("python run_all.py").splitlines()


def test_the_examples_metal_kernel_in_the_emulator(user, snake_ops):
    if not (user.root / "build/dev/tests/metal/libmock_mps.so").exists():
        pytest.skip("the Metal emulator is not built")
    user.write("check_snake.py", CHECK_SNAKE)
    printed = user.run(f'PYTHONPATH=. python "{user.root}/tests/metal/emulate.py" check_snake')
    assert "passed: mps" in printed


def test_an_app_on_installed_packages(guide):
    assert "0.50" in guide.splitlines()


def test_static_archives_in_any_order_or_only_the_ops_of_a_program(user, program, guide):
    user.write("apps/register.cpp", REGISTER)
    user.write("apps/CMakeLists.txt", APPS)
    user.run(f'cmake -S apps -B apps/build -DCMAKE_PREFIX_PATH="{user.packages}"')
    user.run("cmake --build apps/build --parallel 2")
    for app in ("forward", "reverse", "chosen"):
        printed = user.run(f"apps/build/{app} all.pte")
        assert FIRST_VALUE in printed.splitlines() and "already" not in printed
        assert printed.count("register it from main()") == 2
    assert FIRST_VALUE in user.run("apps/build/shared all.pte").splitlines()
    assert "0.50" in user.run("apps/build/forward model.pte").splitlines()
    assert "my_ops::box_iou" in user.run("apps/build/chosen model.pte", status=1)
    whole, chosen = (user.folder / "apps/build" / app for app in ("forward", "chosen"))
    assert chosen.stat().st_size < whole.stat().st_size / 2


def test_two_ops_of_one_name_are_an_error(user, program):
    twin = f'cp "{user.packages}/my_ops/lib/libmy_ops_ops.so" twin.so'
    printed = user.run(f"{twin}; opkiln-run all.pte --ops my_ops --ops twin.so", status=1)
    assert "another op named my_ops::_scale_backward is already registered" in printed


def test_an_app_that_builds_opkiln_with_no_python_and_no_torch(user, guide):
    (user.folder / "opkiln").symlink_to(user.root)
    tools = user.folder / "tools"
    tools.mkdir()
    for tool in ("as", "ar", "c++", "ld", "make", "ranlib", "uname"):
        (tools / tool).symlink_to(user.run(f"command -v {tool}").strip())
    cmake = f'PATH="{tools}" "{user.packages}/cmake/data/bin/cmake"'
    user.run(f'{cmake} -B build -Dexecutorch_DIR="{user.packages}/executorch/share/cmake"')
    user.run(f"{cmake} --build build --parallel 2")
    assert "0.50" in user.run("build/app model.pte").splitlines()
    assert "torch_cpu" not in user.run("ldd build/app")
    assert "Python_EXECUTABLE" not in (user.folder / "build/CMakeCache.txt").read_text()
