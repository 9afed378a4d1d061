# shellcheck shell=sh
# The lab's shell on a node, added as an operator's service. It runs each line that arrives on the third serial port.
exec 3<>/dev/ttyS2
stty raw -echo clocal <&3
echo '<3>listening'
while read -r line <&3; do
    (eval "$line") </dev/null >&3 2>&3
    echo "@@status $?" >&3
done
