# Compiler and linker flags: warnings, hardening and sanitizers.
set(CMAKE_C_STANDARD 23)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(CheckCCompilerFlag)
include(CheckIPOSupported)
include(CheckPIESupported)
include(CheckSymbolExists)
check_pie_supported()

add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra)
# musl's FD_SET and CMSG_NXTHDR macros fail -Wconversion, and no cast suits both C libraries.
check_symbol_exists(__GLIBC__ features.h HAVE_GLIBC)
if(HAVE_GLIBC)
  add_compile_options(-Wconversion)
endif()
add_compile_options(-Wshadow -Wvla -Wformat=2 -Wstrict-prototypes
                    -ffile-prefix-map=${PROJECT_SOURCE_DIR}/=)
if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
  # Initialized structs are hashed, compared and sent whole, so their padding must be zero too.
  add_compile_options(-fzero-init-padding-bits=all)
  # GCC 16 links its own libatomic on demand, which the systems that run the program lack.
  add_link_options(-fno-link-libatomic)
endif()
if(SIDELANE_WERROR)
  add_compile_options(-Werror)
endif()

if(SIDELANE_FUZZ)
  set(SIDELANE_SANITIZE address)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

if(SIDELANE_SANITIZE STREQUAL "address")
  set(sanitizer -fsanitize=address,undefined -fno-sanitize-recover=all)
elseif(SIDELANE_SANITIZE STREQUAL "thread")
  set(sanitizer -fsanitize=thread)
elseif(SIDELANE_SANITIZE)
  message(FATAL_ERROR "SIDELANE_SANITIZE is 'address' or 'thread', not '${SIDELANE_SANITIZE}'")
endif()

if(sanitizer)
  add_compile_options(${sanitizer} -O1 -fno-omit-frame-pointer -UNDEBUG)
  add_link_options(${sanitizer})
else()
  add_compile_options(-fstack-protector-strong -fstack-clash-protection
                      "$<$<NOT:$<CONFIG:Debug>>:-U_FORTIFY_SOURCE;-D_FORTIFY_SOURCE=3>")
  add_link_options(LINKER:-z,relro,-z,now,-z,noexecstack LINKER:--as-needed)
  # The data path crosses several layers, so it gains from inlining across files.
  check_ipo_supported(RESULT CMAKE_INTERPROCEDURAL_OPTIMIZATION)
  check_c_compiler_flag(-fcf-protection HAVE_CF_PROTECTION)
  if(HAVE_CF_PROTECTION)
    add_compile_options(-fcf-protection)
  endif()
endif()
