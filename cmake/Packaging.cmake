# What is installed beside the program, and the Debian package.
install(FILES docs/sidelane.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES deploy/systemd/sysusers.conf DESTINATION lib/sysusers.d RENAME sidelane.conf)

# The manual is laid out as in the repository, so that its links work.
install(FILES README.md CHANGELOG.md CONTRIBUTING.md DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(DIRECTORY docs DESTINATION ${CMAKE_INSTALL_DOCDIR} FILES_MATCHING PATTERN *.md)
install(DIRECTORY deploy/chart deploy/example deploy/kustomize deploy/monitoring
        DESTINATION ${CMAKE_INSTALL_DOCDIR}/deploy)
install(DIRECTORY conf/ DESTINATION ${CMAKE_INSTALL_DOCDIR}/examples)
set(links ${PROJECT_BINARY_DIR}/manual-links)
file(MAKE_DIRECTORY ${links})
file(CREATE_LINK examples ${links}/conf SYMBOLIC)
file(CREATE_LINK docs/configuration.md ${links}/configuration.md SYMBOLIC)
install(DIRECTORY ${links}/ DESTINATION ${CMAKE_INSTALL_DOCDIR})

# Only the package writes outside the prefix. It does not own sidelane.ini itself, or dpkg would
# stop an upgrade to prompt about the operator's file.
install(FILES deploy/systemd/sidelane.ini.example DESTINATION /etc/sidelane
        COMPONENT etc EXCLUDE_FROM_ALL)

# The builds that `sidelane preload` copies. They need musl-gcc, so they are compiled only when
# this component is installed.
install(CODE "
  execute_process(
    COMMAND \"${PROJECT_SOURCE_DIR}/deploy/lib/portable-preload.sh\"
            \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/${SIDELANE_LIBRARY_DIR}/sidelane\"
    COMMAND_ERROR_IS_FATAL ANY)"
  COMPONENT portable-preload EXCLUDE_FROM_ALL)

set(CPACK_INSTALL_CMAKE_PROJECTS ${PROJECT_BINARY_DIR} sidelane ALL /
                                 ${PROJECT_BINARY_DIR} sidelane etc /
                                 ${PROJECT_BINARY_DIR} sidelane portable-preload /)

# The unit names the program by its full path, and the prefix is known only when installing.
install(CODE "
  set(UNIT_PREFIX \"\${CMAKE_INSTALL_PREFIX}\")
  if(UNIT_PREFIX MATCHES \"/_CPack_Packages/\")
    set(UNIT_PREFIX /usr)
  endif()
  set(CMAKE_INSTALL_BINDIR \"${CMAKE_INSTALL_BINDIR}\")
  configure_file(\"${PROJECT_SOURCE_DIR}/deploy/systemd/sidelane.service.in\"
                 \"${PROJECT_BINARY_DIR}/sidelane.service\" @ONLY)")
install(FILES ${PROJECT_BINARY_DIR}/sidelane.service DESTINATION lib/systemd/system)

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The Sidelane maintainers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY ${PROJECT_DESCRIPTION})
set(CPACK_PACKAGE_DESCRIPTION "Paired proxies multiplex local connections onto RDMA links, and keep
them open over TCP when the fabric fails. A preloaded library lets unmodified
programs reach their proxy through shared memory.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS ibverbs-providers)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS nftables)
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA conffiles postinst prerm postrm)
list(TRANSFORM CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA PREPEND ${PROJECT_SOURCE_DIR}/deploy/systemd/)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
include(CPack)
