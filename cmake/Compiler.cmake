# Rejects an unsupported compiler at configure time, before it fails on C23 syntax.
set(compiler "${CMAKE_C_COMPILER_ID} ${CMAKE_C_COMPILER_VERSION} (${CMAKE_C_COMPILER})")
if(SIDELANE_FUZZ)
  if(NOT CMAKE_C_COMPILER_ID STREQUAL "Clang" OR CMAKE_C_COMPILER_VERSION VERSION_LESS 22)
    message(FATAL_ERROR "SIDELANE_FUZZ needs clang 22 or later, but the C compiler is ${compiler}. "
                        "Run: cmake --preset fuzz --fresh")
  endif()
elseif(NOT CMAKE_C_COMPILER_ID STREQUAL "GNU" OR CMAKE_C_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "Sidelane needs GCC 16 or later, but the C compiler is ${compiler}. "
                      "Set CC to GCC 16 and configure with --fresh. If the distribution lacks it, "
                      "deploy/lib/install-toolchain.sh installs it.")
endif()
