# make -j on stagefs. In a shared directory that holds in/0 to in/9 and these two files:
#
#   stagefs run --rules make.rules . . -- make -j8
#
# Where recipes go to several nodes, each needs a barrier of its own:
#
#   STAGEFS_ORIGIN=$PWD STAGEFS_RULES=$PWD/make.rules make -j8 SHELL=stagefs-bash
WIDTH = 10
NUMBERS := $(shell seq 0 $$(($(WIDTH) - 1)))
wrap = $(shell echo $$((($(1)) % $(2))))

all: $(NUMBERS:%=out/second-%)

define concatenate
@mkdir -p $(@D)
cat $+ >$@.tmp && mv $@.tmp $@
endef

.SECONDARY:
.SECONDEXPANSION:

out/first-%: in/$$(call wrap,$$*,10) in/$$(call wrap,$$* + 1,10)
	$(concatenate)

out/second-%: out/first-$$* out/first-$$(call wrap,$$* + 1,$(WIDTH))
	$(concatenate)
