# The Python package carries the C and C++ examples beside include/ and lib/, as a tarball does.
if(SKBUILD)
  install(DIRECTORY examples/c examples/cpp DESTINATION examples FILES_MATCHING
          REGEX "/(Makefile|CMakeLists\\.txt|[^/]+\\.(c|cpp|h))$")
endif()
