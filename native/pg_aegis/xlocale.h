/*
 * The headers of a server that was built against an old glibc, as conda-forge's
 * is, ask for <xlocale.h>. Since glibc 2.26 its contents are in <locale.h>.
 */
#if __has_include_next(<xlocale.h>)
#include_next <xlocale.h>
#endif
