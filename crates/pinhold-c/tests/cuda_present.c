/* Says why there is no GPU to test on, if there is none. It loads the driver only through pinhold,
 * so it starts without one. */
#include <stdio.h>

#include <pinhold.h>

int main(void) {
    pinhold_domain *domain;
    if (pinhold_domain_cuda(0, 0, NULL, &domain)) return puts(pinhold_last_error()), 1;
    return pinhold_domain_destroy(domain), 0;
}
