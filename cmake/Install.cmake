# With the extension, everything goes into the Python package, so that a wheel serves C++ too.
if(INSTEP_BUILD_PYTHON)
  set(library_folder instep)
  set(include_folder instep/include)
  set(config_folder instep/cmake)
  file(CONFIGURE OUTPUT _built_for.py CONTENT "TORCH = \"@INSTEP_TORCH_VERSION@\"\n" @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/_built_for.py DESTINATION instep)
  install(TARGETS _C LIBRARY DESTINATION instep)
else()
  include(GNUInstallDirs)
  set(library_folder ${CMAKE_INSTALL_LIBDIR})
  set(include_folder ${CMAKE_INSTALL_INCLUDEDIR})
  set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/instep)
endif()

install(TARGETS instep LIBRARY DESTINATION ${library_folder})
install(DIRECTORY src/instep DESTINATION ${include_folder}
        FILES_MATCHING PATTERN *.h PATTERN bindings EXCLUDE REGEX "/instep/cpu$" EXCLUDE)

include(CMakePackageConfigHelpers)
configure_package_config_file(cmake/instep-config.cmake.in package/instep-config.cmake
  INSTALL_DESTINATION ${config_folder} PATH_VARS library_folder include_folder
  NO_CHECK_REQUIRED_COMPONENTS_MACRO)
write_basic_package_version_file(package/instep-config-version.cmake COMPATIBILITY SameMinorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${config_folder})
install(FILES cmake/Locate.cmake DESTINATION ${config_folder})
