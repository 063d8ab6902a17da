find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(instep_tests ${test_sources})
target_link_libraries(instep_tests PRIVATE instep_xla GTest::gtest_main)
target_compile_definitions(instep_tests PRIVATE INSTEP_CPU_PLUGIN="${INSTEP_PJRT_DIR}/xla_cpu_pjrt.so")
gtest_discover_tests(instep_tests PROPERTIES TIMEOUT 60 DISCOVERY_MODE PRE_TEST)
