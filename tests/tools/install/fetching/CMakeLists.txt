cmake_minimum_required(VERSION 3.24)
project(fetching CXX)

include(FetchContent)
FetchContent_Declare(gradsync URL "${GRADSYNC_URL}")  # or GIT_REPOSITORY and GIT_TAG
FetchContent_MakeAvailable(gradsync)                  # only downloads, since there is no CMakeLists.txt
set(meson_build "${gradsync_SOURCE_DIR}/build-install")
if(NOT EXISTS "${meson_build}/build.ninja")
  execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND meson setup "${meson_build}" "${gradsync_SOURCE_DIR}"
    --prefix "${gradsync_BINARY_DIR}" --libdir lib ${GRADSYNC_OPTIONS})
endif()
execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND meson install --quiet --only-changed -C "${meson_build}")
find_package(gradsync REQUIRED PATHS "${gradsync_BINARY_DIR}" NO_DEFAULT_PATH)

add_executable(train train.cpp)
target_link_libraries(train PRIVATE gradsync::gradsync)
