# The ways in which users of OVMS add packages to its image.
FROM localhost/corkage:1
USER root
RUN pip3 install inflection
USER ovms
RUN pip install humanize && python3 -m pip install --user roman
ENTRYPOINT ["/ovms/bin/ovms"]
